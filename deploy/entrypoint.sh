#!/bin/sh
# Runs fnmesh, or stands in for TensorFlow Serving's image when it is started as that one is: with MODEL_NAME
# or MODEL_BASE_PATH, with a model mounted at its default place, or with its flags and no command.
set -eu

if [ "${0##*/}" = tensorflow_model_server ]; then
    exec fnmesh model-server --host=0.0.0.0 "$@"
fi

model=${MODEL_BASE_PATH:-/models}/${MODEL_NAME:-model}
case "${1:-}" in
    --help | --version) exec fnmesh "$@" ;;
    --*) ;;
    "")
        if [ -z "${MODEL_NAME:-}${MODEL_BASE_PATH:-}" ] && [ ! -d "$model" ]; then
            # It refuses to start without FNMESH_TOKEN.
            exec fnmesh serve --listen=0.0.0.0:7420 --link-port=7421 --http=0.0.0.0:7422 \
                --state=/var/lib/fnmesh/state
        fi
        ;;
    *) exec fnmesh "$@" ;;
esac
exec fnmesh model-server --host=0.0.0.0 --port=8500 --rest_api_port=8501 \
    --model_name="${MODEL_NAME:-model}" --model_base_path="$model" "$@"
