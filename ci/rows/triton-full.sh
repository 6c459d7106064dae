FULL=1 source ci/rows/triton.sh
