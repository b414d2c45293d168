from comfyui_vulkan.doctor import main

raise SystemExit(main())
