# The image's entry. With no arguments, or with flags, it serves ComfyUI. Anything else is a command to run.
case "${1--}" in
-*)
    if [ ! -w "$COMFYUI_VULKAN_DATA" ]; then
        echo "User $(id -u) cannot write to $COMFYUI_VULKAN_DATA, which belongs to" \
            "$(stat -c %u:%g "$COMFYUI_VULKAN_DATA"). Give the folder to this user, or name its owner with --user." >&2
        exit 1
    fi
    exec comfyui-vulkan --listen 0.0.0.0 "$@"
    ;;
esac
exec "$@"
