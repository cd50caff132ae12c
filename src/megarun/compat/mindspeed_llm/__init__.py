"""Behind `mindspeed`."""
