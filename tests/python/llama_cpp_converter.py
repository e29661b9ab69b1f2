"""Runs llama.cpp's converter, in a process of its own since it has its own `gguf` package.

It reads a line `[checkpoint, GGUF path, is a tower, more fields]` for each job, and answers with the error or null.
"""

import json
import sys
import traceback
from pathlib import Path


def convert(folder, path, is_tower, fields):
    import conversion
    import gguf

    kind = conversion.ModelType.MMPROJ if is_tower else conversion.ModelType.TEXT
    own = conversion.ModelBase.load_hparams(folder, False) | fields
    hparams = {name: value for name, value in own.items() if value is not None or name not in fields}
    converter = conversion.get_model_class(conversion.get_model_architecture(hparams, kind), mmproj=is_tower)
    converter.no_mtp = True
    model = converter(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, hparams=hparams)
    # It knows a tokenizer by its hash, and so refuses a tiny one.
    for each in (model, getattr(model, "impl", model)):
        each.set_vocab = lambda each=each: (
            each.gguf_writer.add_tokenizer_model("none"),
            each.gguf_writer.add_vocab_size(each.hparams["vocab_size"]),
        )
    model.write()


if __name__ == "__main__":
    sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        folder, path, *options = json.loads(line)
        try:
            convert(Path(folder), Path(path), *options)
            print("null", file=answers, flush=True)
        except Exception:
            print(json.dumps(traceback.format_exc()), file=answers, flush=True)
