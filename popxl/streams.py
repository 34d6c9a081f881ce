"""Streams between the host and the device."""

from popxl._ir.streams import DeviceToHostStream, HostToDeviceStream, Stream, d2h_stream, h2d_stream

__all__ = ["DeviceToHostStream", "HostToDeviceStream", "Stream", "d2h_stream", "h2d_stream"]
