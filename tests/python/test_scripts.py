import passes
import public_surface
import support_table
from check_intel_isa import SOURCES, Kernel, faults_of


def test_nothing_leaves_the_public_surface():
    listed, found = public_surface.listed(), public_surface.surface()
    assert listed - found == set(), "programs rely on these"
    assert found - listed == set(), "run scripts/public_surface.py"


def test_the_support_table_is_current():
    page = support_table.PAGE.read_text()
    assert support_table.updated(page) == page


def test_the_isa_check_wants_block_loads_and_prefetches():
    lines = {
        "dpas": "  dpas.8x8 (16|M0) r1:f",
        "2D block load": "  load_block2d.ugm.d32t.a64 (1|M0)  r12:8 [r9:1]",
        "2D block prefetch": "  load_block2d.ugm.d16.a64.ca.ca (1|M0)  null:0 [r9:1]",
        "2D block store": "  store_block2d.ugm.d16.a64 (1|M0)  [r9:1] r12:4",
    }
    others = [
        Kernel(name, "\n".join(lines.values())) for name in ("Xmx2dFlash<Half>", "Xmx2dScan", "Solve<FragmentTile>")
    ]
    for missing in lines:
        gemm = Kernel("Xmx2dGemm<FloatWeights>", "\n".join(line for name, line in lines.items() if name != missing))
        assert faults_of([gemm, *others], SOURCES["xmx2d"]) == [f"{gemm.name} has no {missing}"]


def test_the_isa_check_finds_each_fault():
    matvec = Kernel("Matvec<Q4_0, 1>", "//.instCount 1\n  dp4a (16|M0) r1.0<1>:d")
    matrix = Kernel("TiledGemm<XmxMainloop<16> >", "//.instCount 1\n  dpas.8x8 (16|M0) r1:f")
    flash = Kernel("FlashTiles<XmxTile<16>, MlaDecodeArgs>", matrix.assembly)
    plain, tiles = SOURCES["sub_group_16"], SOURCES["xmx_16"]
    assert faults_of([matvec], plain) == faults_of([matrix, flash], tiles) == []
    assert faults_of([flash], tiles) == ["no kernel matches XmxMainloop"]
    assert faults_of([Kernel(matvec.name, "// dp4a")], plain) == [f"{matvec.name} has no dp4a"]
    assert faults_of([flash, Kernel(matrix.name, "//.spill size 64\n  mad")], tiles) == [
        f"{matrix.name} spills 64 bytes",
        f"{matrix.name} has no dpas",
    ]


def test_a_pass_is_remembered_until_a_file_or_the_command_changes(tmp_path):
    header, runs = tmp_path / "a header.h", []

    def passed(command="tidy"):
        passes._digest_of.cache_clear()
        runs.clear()

        def check():
            runs.append(None)
            return [str(header)] if header.read_text() == "good" else None

        return passes.passes(tmp_path / "passes", [command], check), len(runs)

    header.write_text("good")
    assert [passed(), passed(), passed("other")] == [(True, 1), (True, 0), (True, 1)]
    header.write_text("bad")
    assert [passed(), passed()] == [(False, 1), (False, 1)]
