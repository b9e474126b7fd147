"""From sampled tokens to text: the commit path, stops and drafts."""
