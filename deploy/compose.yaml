# Build or load the image first: see docs/install.md.
#
#   mkdir -p ~/comfy-data
#   RENDER_GID=$(stat -c %g /dev/dri/renderD128) docker compose up -d     AMD and Intel
#   docker compose up -d nvidia                                           NVIDIA
#
# COMFY_DATA names another data folder, and COMFY_USER its owner (uid:gid).

x-server: &server
  image: comfyui-vulkan:latest
  pull_policy: never
  user: ${COMFY_USER:-1000:1000}
  ports:
    - 127.0.0.1:8188:8188 # ComfyUI has no login.
  volumes:
    - ${COMFY_DATA:-~/comfy-data}:/data
  read_only: true
  tmpfs:
    - /tmp:exec # pip builds some custom nodes' requirements there.
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped

services:
  comfyui:
    <<: *server
    devices: [/dev/dri]
    group_add: ["${RENDER_GID:-1000}"]

  nvidia:
    <<: *server
    profiles: [nvidia]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu, compute, utility, graphics] }
