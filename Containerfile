# The image for people without Nix: see docs/install.md.
FROM debian:trixie-backports

# libegl1 and libxext6 are for NVIDIA's driver, which the container toolkit brings without them. git is for custom
# nodes, and libgl1 and libglib2.0 for the OpenCV that many of them install.
RUN apt-get update \
 && apt-get install -y --no-install-recommends -t trixie-backports mesa-vulkan-drivers libegl1 libgl1 \
 && apt-get install -y --no-install-recommends ca-certificates curl git libglib2.0-0t64 libxext6 python3-venv \
 && rm -r /var/lib/apt/lists/* \
 && echo comfy:x:1000:1000:ComfyUI:/data:/bin/sh >> /etc/passwd \
 && mkdir -m 1777 /data

COPY . /opt/comfyui-vulkan
# One start sets everything up, proves that it works, and leaves the bytecode that no later user could write.
RUN cd /opt/comfyui-vulkan \
 && scripts/env comfyui-vulkan --cpu --quick-test-for-ci \
 && for name in python comfyui-vulkan modelutils; do ln -s "$PWD/.deps/python/bin/$name" /bin/; done
ENV COMFYUI_PATH=/opt/comfyui-vulkan/.deps/ComfyUI
ENV VKRT_SHADERC=/opt/comfyui-vulkan/.deps/shaderc/lib/libshaderc.so

# nix/image-config.nix reads the rest, so that both images start alike. Keep it to one setting a line, unquoted.
ENV PATH=/bin
ENV HOME=/data
# PyTorch asks for the user's name, and an arbitrary --user has no passwd entry.
ENV USER=comfy
ENV LANG=C.UTF-8
ENV COMFYUI_VULKAN_DATA=/data
ENV PYTHONNOUSERSITE=1
ENV PYTHONUNBUFFERED=1
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
LABEL org.opencontainers.image.title=comfyui-vulkan
LABEL org.opencontainers.image.licenses=GPL-3.0-only
USER 1000:1000
WORKDIR /data
VOLUME /data
EXPOSE 8188/tcp
# As process 1, Python ignores SIGTERM. ComfyUI stops cleanly on SIGINT.
STOPSIGNAL SIGINT
HEALTHCHECK --interval=30s --timeout=20s --start-period=600s CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8188/prompt"]
ENTRYPOINT ["/bin/sh", "/opt/comfyui-vulkan/deploy/entrypoint.sh"]
