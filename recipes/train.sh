#!/usr/bin/env bash
# Train the shipped weights: recipes/train.sh EORSSD runs [MODEL...]. Run it again to go on after an interruption.
set -euo pipefail
data=$1 runs=$2 recipes=$(dirname "$0")
shift 2
[ $# -gt 0 ] || set -- pcfnet udcnet dpuformer dafnet gcrnet

stage() { edgesod train --data "$data" --resume --out "$runs/$1" --recipe "$recipes/$2.toml" "${@:3}"; }

stage backbone 1-backbone --model pcfnet --option kernels=separable --input-size 224
for model; do
  own=(--model "$model")
  if [ "$model" = dafnet ]; then own+=(--set loss=bce_iou); fi  # class balance favours maps that are too wide
  stage "$model-2" 2-decoder "${own[@]}" --backbone-weights "$runs/backbone/best.safetensors"
  stage "$model-3" 3-whole "${own[@]}" --weights "$runs/$model-2/best.safetensors"
  stage "$model-4" 4-longer "${own[@]}" --weights "$runs/$model-3/best.safetensors"
  if [ "$model" = dafnet ]; then
    stage "$model-5" 5-finer "${own[@]}" --input-size 384 --weights "$runs/$model-4/best.safetensors"
  fi
done
