"""Starting, watching and talking to workers, whatever they host."""
