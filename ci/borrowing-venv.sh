# Makes an environment in $1 for the packages after it, which borrows the rest from this one.
borrowing_venv() {
  local folder=$1
  shift
  grep -qsxF "$*" "$folder/pins" && return
  rm -rf "$folder"
  python -m venv "$folder"
  python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
    > "$("$folder/bin/python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
  "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
  echo "$*" > "$folder/pins"
}
