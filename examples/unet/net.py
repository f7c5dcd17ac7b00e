"""The model. Only the coordinator reads this file, and only it needs MONAI."""

from monai.networks.nets import UNet


def unet():
    return UNet(3, in_channels=1, out_channels=3, channels=(8, 16, 32), strides=(2, 2), num_res_units=2)
