any_stream: int  # an object that stands for one
