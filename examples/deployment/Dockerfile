# An image that serves on CPUs. It is linted only: it has never been built or run.
# From the repository's root: docker build -f examples/deployment/Dockerfile -t polyrail .

FROM python:3.12-bookworm AS build
RUN python -m venv /opt/polyrail
ENV PATH=/opt/polyrail/bin:$PATH POLYRAIL_REQUIRE_KERNELS=1
WORKDIR /source
COPY constraints.txt ./
# PyPI's torch brings several gigabytes of CUDA libraries.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY polyrail polyrail
RUN pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.12-slim-bookworm
COPY --from=build /opt/polyrail /opt/polyrail
RUN useradd --uid 10001 --create-home polyrail && install -d -o polyrail /home/polyrail/.cache
USER 10001
ENV PATH=/opt/polyrail/bin:$PATH HOME=/home/polyrail
EXPOSE 8000
ENTRYPOINT ["polyrail", "serve"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]
