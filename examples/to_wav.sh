#!/bin/sh
# Any program is a handler. This turns every recording under IN into 16 kHz mono WAV: to_wav.sh IN OUT
exec shardrun --workers-per-gpu 4 --gpus none --timeout 10m --suffix .wav --drop-extension "$1" "$2" \
    -- ffmpeg -loglevel error -i '{in}' -ar 16000 -ac 1 '{out}'
