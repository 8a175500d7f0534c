"""Gives fp4tune the small operations between a model's 4-bit products, once the model has been loaded.

No parameter is copied, moved or renamed, and each call reads the weights from vLLM's own modules. So reloading, sleep
and offloading need nothing from here. Whatever depends on the token count happens inside an opaque operator.
"""
