@echo off
rem Serves ComfyUI on 127.0.0.1:8188. Flags go to comfyui-vulkan.
setlocal
call "%~dp0env.cmd" --serve %*
set "STATUS=%ERRORLEVEL%"
rem After a double click, the window would close on the message.
if not "%STATUS%"=="0" if "%~1"=="" pause
exit /b %STATUS%
