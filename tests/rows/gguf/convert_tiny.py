"""Runs llama.cpp's converter on folders whose tokenizer it does not know."""

import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf as converter

find_class = converter.get_model_class


def with_any_vocabulary(*arguments, **options):
    found = find_class(*arguments, **options)
    found.get_vocab_base_pre = lambda *_: "gpt-2"
    found.set_vocab = lambda self: (
        self._set_vocab_gpt2(),
        self.gguf_writer.add_token_merges(["a b"]),
    )
    return found


converter.get_model_class = with_any_vocabulary
for folder in map(Path, sys.argv[2:]):
    sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    converter.main()
