# Runs from the source tree with no network, on the machine's own torch and transformers.
# HARDWARE takes options of `python3 -m ci.hardware`, such as "--stages kernels --patience 2".
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 ci/entry_points.py "$work"
export PYTHONPATH=$PWD:$work${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
python3 -m ci.hardware "$DEVICE" --scratch "$work" --out "${OUT:-build/hardware}" ${HARDWARE:-}
