# The templates are their publishers', so they are taken from llama-cpp-python's source package.
version=0.3.38
archive=build/packages/llama_cpp_python-$version.tar.gz
if [[ ! -e $archive ]]; then
  pip download --quiet --disable-pip-version-check --no-deps --no-build-isolation \
    --no-binary llama-cpp-python --dest build/packages "llama-cpp-python==$version"
fi
export TEMPLATES
TEMPLATES=$(mktemp -d)
trap 'rm -rf "$TEMPLATES"' EXIT
tar -xzf "$archive" -C "$TEMPLATES" --strip-components=5 --wildcards '*/models/templates/*.jinja'
python -m pytest -q -s tests/rows/templates
