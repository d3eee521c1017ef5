# One image for the coordinator, the workers and Ray's nodes. From the repository's root:
#   docker build -f deploy/Dockerfile -t fnmesh:0.1.0 .
# Add --build-arg EXTRAS=ray, cuda or ray,cuda for those.

# The full image has a compiler, for dependencies that have no wheel.
FROM python:3.11-bookworm AS build
ARG EXTRAS=""
WORKDIR /source
COPY . .
RUN pip install --no-cache-dir --ignore-installed --prefix /installed --constraint constraints.txt \
    ".[text,forests,postgres${EXTRAS:+,$EXTRAS}]"

FROM python:3.11-slim-bookworm
COPY --from=build /installed /usr/local
COPY deploy/entrypoint.sh /usr/local/bin/entrypoint
COPY deploy/entrypoint.sh /usr/bin/tensorflow_model_server
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 7420 --user-group --create-home fnmesh \
    && install -d -o fnmesh -g fnmesh -m 0700 /var/lib/fnmesh
# A number, so that Kubernetes can tell that it is not root.
USER 7420:7420
WORKDIR /home/fnmesh
# gRPC, the link for workers, and metrics with the status page; then a model server's gRPC and REST.
EXPOSE 7420 7421 7422 8500 8501
ENTRYPOINT ["/usr/local/bin/entrypoint"]
