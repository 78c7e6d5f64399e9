# SPDX-License-Identifier: GPL-2.0

obj-y					:= control.o fold.o
obj-$(CONFIG_COALESCE_PLACEMENT)	+= frames.o placement.o sizes.o
