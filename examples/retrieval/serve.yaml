# polyrail serve --config examples/retrieval/serve.yaml
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served-model-name: chat
    kv-cache-memory: 1GB
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embedder
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served-model-name: reranker
