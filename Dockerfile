# The compiler runs on the builder's own architecture: under emulation the AWS SDK would take hours.
FROM --platform=$BUILDPLATFORM rust:1.100-bookworm AS build
ARG BUILDARCH TARGETARCH
RUN [ "$BUILDARCH" = "$TARGETARCH" ] \
    || { apt-get update && apt-get install --yes --no-install-recommends "crossbuild-essential-$TARGETARCH"; }
WORKDIR /source
COPY . .
RUN manifests/image/compile.sh "$TARGETARCH" /berth

# This stage has the target's loader and libraries, of the same Debian release.
FROM buildpack-deps:bookworm-curl AS root
COPY --from=build /berth /source/manifests/image/root.sh /input/
RUN /input/root.sh /input/berth /image && /input/berth --version

FROM scratch
COPY --from=root /image /
USER 65532:65532
ENTRYPOINT ["/berth"]
