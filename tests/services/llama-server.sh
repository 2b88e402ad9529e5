#!/usr/bin/env bash
# llama.cpp's llama-server on 127.0.0.1, serving SmolLM2-135M-Instruct in float32 with 4 slots of 512 tokens.
#
#   llama-server.sh install                   install it and the model, once, in LLAMA_PREFIX
#   llama-server.sh serve PORT [OPTION...]    become the engine; the options go to it
#
# Needs micromamba, python3, and to_gguf.py beside it.
set -euo pipefail

prefix=${LLAMA_PREFIX:-${XDG_CACHE_HOME:-$HOME/.cache}/shardrun-test/llama}
model=HuggingFaceTB/SmolLM2-135M-Instruct
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1

case ${1:-} in
    install)
        [[ ! -e $prefix/model.gguf ]] || exit 0
        [[ -x $prefix/bin/llama-server ]] || micromamba create -q -y -p "$prefix" -c conda-forge 'llama.cpp=*=cpu*'
        python3 -m pip install -q --no-compile --upgrade --target "$prefix/convert" gguf huggingface_hub
        PYTHONPATH=$prefix/convert python3 "$(dirname "$0")/to_gguf.py" "$model" "$prefix/model.gguf"
        ;;
    serve)
        exec "$prefix/bin/llama-server" -m "$prefix/model.gguf" --alias "$model" --port "$2" \
            --parallel 4 --ctx-size 2048 --threads 1 --cache-ram 0 --offline --no-webui \
            --cache-type-k f32 --cache-type-v f32 --flash-attn off "${@:3}" # in half precision, near ties flip
        ;;
    *) echo "usage: $0 install | serve PORT [OPTION...]" >&2; exit 2 ;;
esac
