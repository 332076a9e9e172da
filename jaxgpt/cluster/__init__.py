"""The machines: joining a job, launchers' variables, the watchdog, devices and their data sheets."""
