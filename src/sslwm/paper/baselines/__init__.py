"""The watermarks that the paper compares SSL-WM with, and forgery attacks."""
