"""A small convolutional network for MNIST, with 431,080 parameters."""

from torch import nn
from torch.nn import functional as F

PIXEL_MEAN, PIXEL_STD = 0.1307, 0.3081  # of the training images, whose pixels run from 0 to 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 20, 5)
        self.conv2 = nn.Conv2d(20, 50, 5)
        self.fc1 = nn.Linear(4 * 4 * 50, 500)
        self.fc2 = nn.Linear(500, 10)

    def forward(self, x):
        x = (x - PIXEL_MEAN) / PIXEL_STD  # here, so that every site and later user scales alike
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc2(F.relu(self.fc1(x.flatten(1))))
