name: recurrent
width: 64
