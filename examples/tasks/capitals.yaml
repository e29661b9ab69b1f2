# The data's path is relative to the repository's root.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/capitals.jsonl
test_split: test
output_type: generate_until
description: "Country: Norway\nCapital: Oslo\n\nCountry: Kenya\nCapital: Nairobi\n\n"
doc_to_text: "Country: {{country}}\nCapital:"
doc_to_target: " {{capital}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 8
  do_sample: false
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
