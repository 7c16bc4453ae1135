name: reptile
