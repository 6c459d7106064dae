source ci/borrowing-venv.sh
borrowing_venv build/lm-eval "lm-eval[api]==0.4.13" accelerate
python -m pytest -q -s tests/rows/lm_eval
