// The tests of a recording's list of ops, and of its passes.
#pragma once

namespace ferrule::conformance {

void an_op_lists_what_it_reads_and_writes();
void a_replay_stops_at_each_foreign_op();
void optimize_removes_hoists_and_fuses();
void a_norm_does_not_move_past_a_write_of_its_weight();

}  // namespace ferrule::conformance
