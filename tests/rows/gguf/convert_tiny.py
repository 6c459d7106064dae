"""Runs llama.cpp's converter on folders whose tokenizer it does not know."""

import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf as converter

find_class = converter.get_model_class


def write_vocabulary(self):
    tokens = [*map(str, range(self.hparams["vocab_size"]))]
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_tokenizer_pre("gpt-2")
    self.gguf_writer.add_token_list(tokens)
    self.gguf_writer.add_token_types([1] * len(tokens))
    self.gguf_writer.add_token_merges(["1 0"])


def with_any_vocabulary(*arguments, **options):
    found = find_class(*arguments, **options)
    found.set_vocab = write_vocabulary
    return found


converter.get_model_class = with_any_vocabulary
for folder in map(Path, sys.argv[2:]):
    sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    converter.main()
