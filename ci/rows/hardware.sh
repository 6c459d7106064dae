# Runs from the source tree with no network, on the machine's own torch, transformers and pytest.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 ci/entry_points.py "$work"
export PYTHONPATH=$PWD:$work${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1

printf 'from polyrail.testing.suite import suite\nTestDevice = suite("%s")\n' "$DEVICE" \
  > "$work/test_device.py"
status=0
python3 -m pytest -q --tb=line -p no:cacheprovider "$work/test_device.py" || status=$?
python3 benchmarks/against_transformers.py --device "$DEVICE" --rounds 3 --random-weights \
  --model "${BENCHMARK_MODEL:-benchmarks/llama-1.7b}"
exit $status
