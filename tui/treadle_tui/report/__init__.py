"""The report: `content` says what is in it, and `console` and `page` draw that."""
