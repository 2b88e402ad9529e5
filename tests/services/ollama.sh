#!/usr/bin/env bash
# Ollama on 127.0.0.1, serving the model of llama-server.sh as "smol", with a context of 256 tokens.
#
#   ollama.sh install        install it, once, in OLLAMA_PREFIX
#   ollama.sh serve PORT     become the engine, with its files in the current folder
#   ollama.sh create PORT    give the running engine its model
#
# Needs micromamba, and `llama-server.sh install` to have run.
set -euo pipefail

cache=${XDG_CACHE_HOME:-$HOME/.cache}/shardrun-test
prefix=${OLLAMA_PREFIX:-$cache/ollama}
if [[ ${1:-} == install ]]; then
    [[ -x $prefix/bin/ollama ]] || micromamba create -q -y -p "$prefix" -c conda-forge 'ollama=*=cpu*'
    exit
fi

# The proxy is a closed port, so that nothing leaves the machine.
export HOME=$PWD OLLAMA_HOST=127.0.0.1:$2 OLLAMA_CONTEXT_LENGTH=256 OLLAMA_NO_CLOUD=1 HTTPS_PROXY=http://127.0.0.1:1
case $1 in
    serve) exec "$prefix/bin/ollama" serve ;;
    create)
        printf 'FROM %s\nPARAMETER num_thread 1\n' "${LLAMA_PREFIX:-$cache/llama}/model.gguf" >Modelfile
        "$prefix/bin/ollama" create smol
        ;;
    *) echo "usage: $0 install | serve PORT | create PORT" >&2; exit 2 ;;
esac
