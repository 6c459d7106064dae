# The schemas are not in this repository. Clone github.com/guidance-ai/jsonschemabench for them.
: "${POLYRAIL_JSONSCHEMABENCH:?must name a checkout of guidance-ai/jsonschemabench}"
python -m pytest -q -s tests/rows/schemas
