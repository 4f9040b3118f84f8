"""Shows runs as text, HTML, matplotlib figures and widgets.

Nothing here starts a process or reads from one: the caller passes in the data.

Importing matplotlib and ipywidgets is slow. So `import ddplab` must not reach figures/, widgets.py,
timeline/drawing.py or timeline/wait_cycle.py. Other modules import them inside functions.
"""
