source ci/borrowing-venv.sh
borrowing_venv build/embeddings sentence-transformers==6.3.0 langchain-openai==1.8.11
export LANGSMITH_TRACING=false HF_HUB_DISABLE_TELEMETRY=1
build/embeddings/bin/python -m pytest -q -s tests/rows/embeddings
