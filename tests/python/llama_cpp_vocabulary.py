"""llama.cpp's tokenizer as an oracle, through its library."""

import ctypes
import os
import shutil
from ctypes import c_bool, c_char_p, c_int32, c_void_p
from pathlib import Path

import gguf
import pytest

_SILENCE = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)(lambda *_: None)


class _ModelParameters(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


def find_library():
    program = shutil.which("llama-simple")
    folder = os.environ.get("FERRULE_TEST_GGML_DIR") or (program and Path(program).parents[1] / "lib")
    if not folder or not (Path(folder) / "libllama.so").exists():
        pytest.skip("needs llama.cpp on PATH, or libllama.so in FERRULE_TEST_GGML_DIR")
    library = ctypes.CDLL(str(Path(folder) / "libllama.so"))
    for name, result, arguments in (
        ("model_default_params", _ModelParameters, []),
        ("model_load_from_file", c_void_p, [c_char_p, _ModelParameters]),
        ("model_free", None, [c_void_p]),
        ("model_get_vocab", c_void_p, [c_void_p]),
        ("tokenize", c_int32, [c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool]),
        ("token_to_piece", c_int32, [c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool]),
        ("vocab_is_eog", c_bool, [c_void_p, c_int32]),
    ):
        function = getattr(library, f"llama_{name}")
        function.restype, function.argtypes = result, arguments
    library.llama_log_set(_SILENCE, None)
    return library


def is_recent(library):
    """Later than b9222, which conda-forge has."""
    return hasattr(library, "llama_load_mode_name")


def write_vocabulary(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if key.endswith(".scores"):  # Only newer releases read integer scores.
            value = list(map(float, value))
        adders = {list: writer.add_array, str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
        adders[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


class LlamaCppVocabulary:
    def __init__(self, library, path):
        self._library = library
        parameters = library.llama_model_default_params()
        # Later releases have two more fields before `vocab_only`.
        parameters.bytes[72 if is_recent(library) else 64] = True
        self._model = library.llama_model_load_from_file(bytes(path), parameters)
        assert self._model, f"llama.cpp cannot load {path}"
        self._vocabulary = library.llama_model_get_vocab(self._model)

    def close(self):
        self._library.llama_model_free(self._model)

    def encode(self, text, add_special=True, parse_special=True):
        data = text.encode()
        ids = (c_int32 * (6 * len(data) + 8))()
        count = self._library.llama_tokenize(
            self._vocabulary, data, len(data), ids, len(ids), add_special, parse_special
        )
        return ids[:count]

    def piece(self, index, special):
        buffer = ctypes.create_string_buffer(4096)
        length = self._library.llama_token_to_piece(self._vocabulary, index, buffer, len(buffer), 0, special)
        return buffer.raw[:length]

    def is_end(self, index):
        return self._library.llama_vocab_is_eog(self._vocabulary, index)
