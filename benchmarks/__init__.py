"""Speed and accuracy on a real GPU, against stable-diffusion.cpp and ComfyUI on CUDA."""
