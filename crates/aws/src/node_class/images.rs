//! The images of a class.

use std::{cmp::Reverse, collections::BTreeMap};

use aws_sdk_ec2::types as ec2;
use berth_api::{
    node::Arch,
    node_class::{AmiFamily, AmiSelectorTerm, EC2NodeClassSpec, ImageFlavor},
};
use futures::future::try_join_all;
use itertools::Itertools;

use super::network::build_filters;
use crate::{
    Error,
    clients::{Clients, filter},
    launch_environment::{
        Cluster,
        images::{Image, build_ssm_parameter_name, describe_images, get_ec2_architecture, get_parameter},
    },
};

const FIELD: &str = "spec.amiSelectorTerms";
const ARCHS: [Arch; 2] = [Arch::Amd64, Arch::Arm64];
const FLAVORS: [ImageFlavor; 3] = [ImageFlavor::Standard, ImageFlavor::Nvidia, ImageFlavor::Neuron];

/// An instance type without an entry is not offered.
pub struct ClassImages(BTreeMap<(Arch, ImageFlavor), Image>);

impl ClassImages {
    pub async fn resolve(clients: &Clients, cluster: &Cluster, spec: &EC2NodeClassSpec) -> Result<Self, Error> {
        let images = match spec.find_alias() {
            Some((family, version)) => resolve_alias(clients, cluster, family, version).await?,
            None => resolve_terms(clients, &spec.ami_selector_terms).await?,
        };
        if images.is_empty() {
            let (region, version) = (&clients.region, &cluster.version);
            return Err(Error::setting(
                FIELD,
                format_args!("no available image in {region} matches, for Kubernetes {version}"),
            ));
        }
        Ok(Self(images))
    }

    pub fn get(&self, arch: Arch, flavor: ImageFlavor) -> Result<&Image, Error> {
        let missing = || Error::setting(FIELD, format_args!("no {flavor} image for {arch} matches"));
        self.0.get(&(arch, flavor)).ok_or_else(missing)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Arch, &Image)> {
        self.0.iter().map(|((arch, _), image)| (*arch, image))
    }
}

type ImageMap = BTreeMap<(Arch, ImageFlavor), Image>;

async fn resolve_alias(
    clients: &Clients,
    cluster: &Cluster,
    family: AmiFamily,
    version: &str,
) -> Result<ImageMap, Error> {
    let variants = ARCHS.into_iter().cartesian_product(FLAVORS).filter(|it| *it != (Arch::Arm64, ImageFlavor::Neuron));
    let lookups = variants.map(async |(arch, flavor)| {
        let name = build_ssm_parameter_name(family, arch, flavor, &cluster.version, version);
        Ok::<_, Error>(get_parameter(clients, &name).await?.map(|id| ((arch, flavor), id)))
    });
    let ids = Vec::from_iter(try_join_all(lookups).await?.into_iter().flatten());
    if ids.is_empty() {
        return Ok(ImageMap::new());
    }
    let found = describe_images(clients, vec![filter("image-id", ids.iter().map(|(_, id)| id).unique())], None).await?;
    let find_image = |id: &str| found.iter().find(|image| image.image_id() == Some(id)).and_then(Image::convert);
    Ok(ids.into_iter().filter_map(|(variant, id)| Some((variant, find_image(&id)?))).collect())
}

/// Nothing tells which drivers such an image has, so it serves every flavor of its architecture.
async fn resolve_terms(clients: &Clients, terms: &[AmiSelectorTerm]) -> Result<ImageMap, Error> {
    let found = try_join_all(terms.iter().map(|term| describe_term(clients, term))).await?.concat();
    let mut images = ImageMap::new();
    for arch in ARCHS {
        let candidates =
            found.iter().filter(|image| image.architecture().map(|it| it.as_str()) == Some(get_ec2_architecture(arch)));
        // EC2's timestamps have one format, so their text sorts by time.
        let newest = candidates.max_by_key(|image| (image.creation_date(), Reverse(image.image_id())));
        if let Some(image) = newest.and_then(Image::convert) {
            images.extend(FLAVORS.map(|flavor| ((arch, flavor), image.clone())));
        }
    }
    Ok(images)
}

async fn describe_term(clients: &Clients, term: &AmiSelectorTerm) -> Result<Vec<ec2::Image>, Error> {
    let id = match &term.ssm_parameter {
        Some(name) => match get_parameter(clients, name).await? {
            None => return Ok(Vec::new()),
            id => id,
        },
        None => term.id.clone(),
    };
    // Anyone can publish an image under any name, so a name alone must not match public images.
    let default_owners = term.name.as_ref().map(|_| vec!["self".to_owned(), "amazon".to_owned()]);
    let owners = term.owner.clone().map(|owner| vec![owner]).or(default_owners);
    let filters = build_filters(&term.tags, [("image-id", id.as_ref()), ("name", term.name.as_ref())]);
    Ok(describe_images(clients, filters, owners).await?)
}
