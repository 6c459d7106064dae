# Screenshots are left in build/screenshots. Look at them after changing the page.
command -v chromium > /dev/null || command -v google-chrome > /dev/null \
  || { echo "This row needs chromium or google-chrome on PATH." >&2; exit 1; }
source ci/borrowing-venv.sh
borrowing_venv build/page playwright==1.66.1
build/page/bin/python -m pytest -q tests/rows/page
