source ci/borrowing-venv.sh
borrowing_venv build/clients openai-agents==0.30.0 langchain-openai==1.8.11
export OPENAI_AGENTS_DISABLE_TRACING=1 LANGSMITH_TRACING=false
build/clients/bin/python -m pytest -q -s tests/rows/clients
