# The Triton kernels, interpreted and compiled. FULL=1 adds the slow cases and the oldest Tritons.
tests=tests/rows/triton
export TRITON_CACHE_DIR=build/triton-cache OMP_NUM_THREADS=1

# Installs version $2 of the package $1 in a folder of its own, and prints that folder.
folder_with() {
  local folder=build/packages/$1-$2
  if [[ ! -f $folder/installed ]]; then
    pip install -q --disable-pip-version-check --no-deps --no-compile --upgrade \
      --target "$folder" "$1==$2" >&2 || return
    touch "$folder/installed"
  fi
  echo "$folder"
}

# Each runs pytest with the packages in $1, on the tests that $2 selects. The interpreter is chosen
# when triton is imported, so it needs a process of its own.
interpret() { TRITON_INTERPRET=1 PYTHONPATH=$1 python -m pytest -q $tests/interpreted -k "$2"; }
compile() { PYTHONPATH=$1 python -m pytest -q $tests/test_compiled.py -k "$2"; }

latest=$(folder_with triton 3.9.0)
# torch 2.11 comes with this one. Its interpreter fails on a loop's bounds under numpy 2.4.
pinned=$(folder_with triton 3.6.0)
pinned+=:$(folder_with numpy 2.2.6)

some_interpreted="not (tiny_model and not llama or more_sequences or experts-unused or 8-of-60-float"
some_interpreted+=" or int4-decode or quantized_linear and -19- or quantized_experts and not zeros"
some_interpreted+=" or -512 or (gated_delta or selective or causal_conv or router) and float16"
some_interpreted+=" or gated_delta_rule-steps or gated_delta_rule-whole or attention-latent-float"
some_interpreted+=" or sample-wide or (attention- or experts- or quantized_ or sampl) and float32)"
some_interpreted+=" or attention-mixed or attention-step or splits or experts-odd"
some_compiled="not (sm_86 or largest or each_quantised or each_prompt or without_bfloat16"
some_compiled+=" or -float16 or -float32 or variants)"
interpreted=$some_interpreted compiled=$some_compiled
pinned_interpreted="float16 and (every-variant or sample-edges or sample-all or experts-odd)"
pinned_compiled="every_program and sm_90-bfloat16"
if [[ ${FULL:-} ]]; then
  interpreted="" compiled="" pinned_interpreted=$some_interpreted pinned_compiled="not sm_86"
fi

PYTHONPATH=$latest python -m pytest -q $tests/test_unavailable.py $tests/test_grids.py
interpret "$latest" "$interpreted" && interpret "$pinned" "$pinned_interpreted" &
failed=0
compile "$latest" "$compiled" || failed=1
compile "$pinned" "$pinned_compiled" || failed=1
wait $!
((failed == 0))

if [[ ${FULL:-} ]]; then
  # Vendors' builds descend from these. They link for AMD only where ROCm is installed.
  for version in 3.0.0 3.2.0; do
    oldest=$(folder_with triton $version)
    compile "$oldest" "not (gfx942 or sm_86 or largest)"
  done
fi
