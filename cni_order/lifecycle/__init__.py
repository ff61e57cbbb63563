"""The stories of ADD, CHECK, DEL, GC and STATUS, told in the words of the layers below."""
