#!/usr/bin/env bash
# Builds, tests and benchmarks everything on a GPU machine, with no network.
#
#   bench/gpu.sh DIRECTORY [STAGE...]
#
# With no stage named, all of them run. One that fails or times out does not stop the later
# ones, unless it is the build. DIRECTORY gets report.txt, with all the output, and the benchmarks' JSON.
set -uo pipefail

stages="build|doctor|test|sanitize|throughput|training|overhead|options|step|dropins|launch"
usage="usage: bench/gpu.sh DIRECTORY [$stages]..."
mkdir -p "${1:?$usage}" && out=$(cd "$1" && pwd) && shift || exit 2
(($#)) || set -- ${stages//|/ }
for stage; do
  [[ $stage =~ ^($stages)$ ]] || { echo "$usage" >&2; exit 2; }
done
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3}
deadline=${DEADLINE:-590}
export PYTHONUNBUFFERED=1
kernel_tests="any_plan or rows_of_every or rectangular or each_kernel"
declare -A sanitized_tests=(
  [cuda]="cuda and ($kernel_tests)"
  [triton]="triton and ($kernel_tests)"
  [cluster]="test_cluster and not falls_back"
  [expansion]="cuda and learnt_jacobi"
  [preparation]="test_preparation and not in_windows"
)

# run_with_timeout SECONDS COMMAND...: interrupts COMMAND after SECONDS, or at the deadline.
run_with_timeout() {
  local remaining=$((deadline - SECONDS))
  ((remaining > 0)) || return 124
  timeout --signal=INT --kill-after=5 $(($1 < remaining ? $1 : remaining)) "${@:2}"
}

run_stage() {
  case $1 in
    build)
      CMAKE_ARGS="-DJACOBICONV_CUDA=ON ${CMAKE_ARGS:-}" \
        run_with_timeout "$deadline" "$python" setup.py -q build_ext --inplace
      ;;
    doctor) run_with_timeout 60 "$python" -m jacobiconv_fast doctor ;;
    test)
      OMP_NUM_THREADS=1 run_with_timeout "$deadline" "$python" -m pytest -q -n auto --dist worksteal -rfE \
        --tb=short --continue-on-collection-errors
      ;;
    throughput | training | overhead | options | step | dropins | launch)
      run_with_timeout "$deadline" "$python" -m bench "$1" --device cuda --processes "${PROCESSES:-1}" --out "$out"
      ;;
    sanitize)
      local check job jobs=() status=0
      for check in {cuda,triton,cluster,preparation,expansion}-{memcheck,racecheck,synccheck}; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_with_timeout "$deadline" compute-sanitizer --tool "${check#*-}" \
          --error-exitcode 1 --kernel-name kns=recurrence --kernel-name kns=dense_dropout --kernel-name kns=prepare_ \
          --kernel-name kns=expand_basis \
          "$python" -m pytest -q --tb=short tests/backends tests/ops/test_{dropout,plans}.py tests/nn/test_learnt_bases.py \
          -k "${sanitized_tests[${check%-*}]}" \
          >"$out/$check.txt" 2>&1 & # not a pipe, which a stopped sanitizer's child would hold open
        jobs+=($!)
      done
      for job in "${jobs[@]}"; do wait "$job" || status=$?; done
      tail -n 2 "$out"/*check.txt
      return $status
      ;;
  esac
}

main() {
  local stage start status summary="" failed=0
  nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv || return 1
  nvcc --version | tail -n 1
  "$python" -c "import torch, triton; print('torch', torch.__version__, 'triton', triton.__version__)"
  for stage; do
    echo "== $stage"
    start=$SECONDS
    run_stage "$stage"
    case $? in 0) status=passed ;; 124 | 137) status="timed out" ;; *) status=FAILED ;; esac
    summary+="$stage: $status, $((SECONDS - start)) s"$'\n'
    [[ $status == passed ]] || { failed=1; [[ $stage != build ]] || break; }
  done
  printf "== summary\n%s" "$summary"
  return $failed
}

main "$@" 2>&1 | tee "$out/report.txt"
