from ferrule.transformers.families.family import Family

LLAMA = Family("llama", ("llama",), "Llama")
