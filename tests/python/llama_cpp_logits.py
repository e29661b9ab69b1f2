"""Prints llama.cpp's logits after some token ids: `LIBRARY MODEL ID...`. A process, since llama.cpp may abort."""

import ctypes
import json
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p


class Parameters(ctypes.Structure):
    _fields_ = (("opaque", c_void_p * 64),)


class Batch(ctypes.Structure):
    _fields_ = (("count", c_int32), ("pointers", c_void_p * 16))


def logits(library, path, ids):
    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        returned = function(*arguments)
        return c_void_p(returned) if result is c_void_p else returned

    library.llama_backend_init()
    model = call("model_load_from_file", c_void_p, c_char_p(path.encode()), call("model_default_params", Parameters))
    context = model.value and call("init_from_model", c_void_p, model, call("context_default_params", Parameters))
    if not context or not context.value:
        sys.exit("llama.cpp cannot load the model")
    call("set_n_threads", None, context, 1, 1)
    tokens = (c_int32 * len(ids))(*ids)
    if call("decode", c_int32, context, call("batch_get_one", Batch, tokens, len(ids))):
        sys.exit("llama.cpp cannot run the model")
    size = call("vocab_n_tokens", c_int32, call("model_get_vocab", c_void_p, model))
    return call("get_logits_ith", POINTER(c_float), context, -1)[:size]


if __name__ == "__main__":
    print(json.dumps(logits(ctypes.CDLL(sys.argv[1]), sys.argv[2], list(map(int, sys.argv[3:])))))
