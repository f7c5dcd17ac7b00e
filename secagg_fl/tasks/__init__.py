"""One file for each kind of task: the request, a site's part, and reading the sum."""
