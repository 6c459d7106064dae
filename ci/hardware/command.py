"""Runs the `polyrail` command itself, with every default."""

import subprocess
import sys

from tokenizers import Tokenizer, models, pre_tokenizers

from ci.hardware.shared import DEVICE, config_of, write_config

folder = write_config("qwen")
words = {f"w{index}": index for index in range(config_of("qwen")["vocab_size"])}
tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer.save(str(folder / "tokenizer.json"))

command = [sys.executable, "-m", "polyrail", "generate", "--model", str(folder), "--random-weights"]
command += ["--device", DEVICE, "--prompt", "w1 w2 w3", "--max-tokens", "8"]
answer = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()
print("It answered:", *answer)
sys.exit(len(answer) != 8 or not set(answer) <= set(words))
