"""Behind `pai_predict`."""
