@echo off
rem Usage: scripts\env.cmd COMMAND...
rem Sets up what is missing under .deps, then runs the command in ComfyUI's environment.
setlocal
set "RECENT=import sys; sys.exit(sys.version_info < (3, 12))"
set "FOUND="
py -3 -c "%RECENT%" >nul 2>nul && set "FOUND=py -3"
if not defined FOUND python -c "%RECENT%" >nul 2>nul && set "FOUND=python"
if not defined FOUND (
    echo scripts\env.cmd: install Python 3.12 or newer, from python.org or the Microsoft Store. 1>&2
    exit /b 1
)
%FOUND% "%~dp0environment.py" %*
exit /b %ERRORLEVEL%
